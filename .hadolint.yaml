# DL3006: every FROM without a tag names a stage of the same file, chosen by a build argument.
# DL3059: each RUN is a layer on purpose.
ignored: [DL3006, DL3059]
failure-threshold: style
