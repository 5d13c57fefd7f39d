# One shell and nothing else. Old turns are dropped.
system: Do what the user asks. A reply without a tool call is your final answer.
workspace: You have a Linux shell with Python and no network. Your files are in /workspace.

tools:
  bash: {does: run}

context: {strategy: truncate}
