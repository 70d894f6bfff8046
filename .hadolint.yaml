# Every FROM without a tag names a stage of the same file, chosen by a build argument.
ignored: [DL3006]
failure-threshold: style
