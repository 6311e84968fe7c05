"use strict";
// The page reads in full without this. It adds zooming, searching and copying, and never writes markup.

const number = (element, name) => parseFloat(element.style.getPropertyValue(name));

function setUpFlames(flames) {
  const [search, reset, share, status] = ["[type=search]", ".reset", "output", ".status"].map((selector) =>
    flames.querySelector(selector),
  );
  const tabs = [...flames.querySelectorAll("[type=radio]")];
  const graphs = flames.querySelectorAll(".flame");
  const shown = () => graphs[tabs.findIndex((tab) => tab.checked)];

  function zoom(frame) {
    const graph = shown();
    const depth = frame ? number(frame, "--y") : 0;
    graph.style.setProperty("--from", frame ? number(frame, "--x") : 0);
    graph.style.setProperty("--span", frame ? number(frame, "--w") : 1);
    for (const other of graph.querySelectorAll("b")) other.classList.toggle("caller", number(other, "--y") < depth);
    reset.disabled = depth === 0;
    frame?.scrollIntoView({ block: "nearest" });
  }

  // Frames come from left to right, callers first, so a match within a match is not counted twice.
  function find() {
    const text = search.value.trim().toLowerCase();
    const matches = [];
    let covered = 0;
    let end = 0;
    for (const frame of shown().querySelectorAll("b")) {
      const isMatch = text !== "" && frame.textContent.toLowerCase().includes(text);
      frame.classList.toggle("match", isMatch);
      if (!isMatch) continue;
      matches.push(frame);
      const [start, width] = [number(frame, "--x"), number(frame, "--w")];
      covered += Math.max(start + width - Math.max(start, end), 0);
      end = Math.max(end, start + width);
    }
    flames.classList.toggle("searching", text !== "");
    share.value = text === "" ? "" : matches.length ? `${(100 * covered).toFixed(1)}% of the time` : "No match";
    return matches.sort((one, other) => number(other, "--w") - number(one, "--w"))[0];
  }

  function refresh() {
    zoom(null);
    return find();
  }

  for (const control of [search, reset, status]) control.hidden = false;
  for (const graph of graphs) {
    graph.addEventListener("click", ({ target }) => target.matches("b") && zoom(target));
    graph.addEventListener("pointerover", ({ target }) => target.matches("b") && (status.textContent = target.title));
  }
  for (const tab of tabs) tab.addEventListener("change", refresh);
  reset.addEventListener("click", refresh);
  search.addEventListener("input", find);
  search.addEventListener("keydown", ({ key }) => {
    if (key === "Enter") zoom(find());
    if (key === "Escape") zoom(null);
  });
  for (const symbol of flames.closest(".profile").querySelectorAll(".symbol")) {
    symbol.addEventListener("click", () => {
      search.value = symbol.value;
      (refresh() ?? flames).scrollIntoView({ block: "nearest" });
    });
  }
}

function setUpCopying(command) {
  const [text, button] = command.children;
  button.hidden = false;
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(text);
    try {
      await navigator.clipboard.writeText(text.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // Some browsers keep the clipboard from a local file.
    }
  });
}

document.querySelectorAll(".flames").forEach(setUpFlames);
document.querySelectorAll(".command").forEach(setUpCopying);
