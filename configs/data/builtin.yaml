# Drawn icons with generated captions, and Python's language reference as prose. Nothing is downloaded.
data:
  train:
    icons: {shards: "builtin:icons/train", weight: 5}
    prose: {shards: "builtin:prose/train", weight: 1}
  val:
    icons: {shards: "builtin:icons/val"}
    prose: {shards: "builtin:prose/val"}
