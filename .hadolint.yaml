# DL3006: every FROM without a tag names a stage of the same file, chosen by a build argument.
# DL3059: each RUN is a layer on purpose.
# DL3067: the stage that is copied whole starts from scratch, and holds only the adapters.
ignored: [DL3006, DL3059, DL3067]
failure-threshold: style
