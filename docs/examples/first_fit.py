"""A factor analysis and two canonical correlation analyses, of bundled data."""

import jaxmv as mv

print("Holzinger and Swineford's nine ability tests\n")
print(mv.efa(mv.datasets.holzinger(), 3))

print("\n\nFrets' head sizes: eldest sons against second sons\n")
heads = mv.datasets.frets()
print(mv.cca(heads["l1", "b1"], heads["l2", "b2"]))

print("\n\nExamination marks: closed book against open book\n")
marks = mv.datasets.exam_marks()
print(mv.cca(marks["mec", "vec"], marks["alg", "ana", "sta"]))
