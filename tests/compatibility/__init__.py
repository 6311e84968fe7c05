"""Extensions and tools at other block sizes, each judged by its own tests or by a backup and a restore."""
