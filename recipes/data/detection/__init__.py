"""Readers of data sets with boxes, in the Pascal VOC and YOLO formats."""
