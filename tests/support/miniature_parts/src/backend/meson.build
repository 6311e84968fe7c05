executable('postgres', 'main.c', 'page.c', 'plain.c', link_with: common, include_directories: headers, install: true)
