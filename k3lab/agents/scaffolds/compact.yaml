# No task trains on this one by default, so it measures how a model takes to a new scaffold.
system: Solve the task step by step. Give the final answer as plain text, without a function call.
workspace: The working directory is /workspace. Nothing can be downloaded.

tools:
  execute: {does: run, description: Execute a script with bash and return what it prints., arguments: {command: script}}
  editor: {does: editor, arguments: {path: file}}

context: {strategy: truncate, history: 24000}

memory: {}
