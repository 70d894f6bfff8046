# Every FROM without a tag names a stage of the same file, chosen by a build argument.
# The one pipe ends in awk, and a failure before it fails the next line.
ignored: [DL3006, DL4006]
failure-threshold: style
