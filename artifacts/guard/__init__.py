"""A guard: the clamp, abstention and calibration that export builds into the ONNX file around a plain model.

`interlock guard` fits it and saves it beside the model as plain numbers. The model and its recipe stay as they were.
"""
