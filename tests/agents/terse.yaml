system: Work.
tools: {bash: {does: run}}
