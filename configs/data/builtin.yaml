# Drawn icons with generated captions, and Python's language reference as prose. Nothing is downloaded.
data:
  train:
    icons: {shards: "builtin:icons/train", weight: 0.9}
    prose: {shards: "builtin:prose/train", weight: 0.1}
  val:
    icons: {shards: "builtin:icons/val"}
    prose: {shards: "builtin:prose/val"}
