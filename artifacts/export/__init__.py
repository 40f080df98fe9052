"""From a candidate as it arrived to the one ONNX file that the gates judge and controllers run.

The same candidate and slot always give the same bytes. Foreign code runs only in confined children, which see the
candidate, generated rows and training rows. Torch never loads in the calling process.
"""

from interlock.artifacts.export.pipeline import Export, export_candidate, rebuild_model

__all__ = ["Export", "export_candidate", "rebuild_model"]
