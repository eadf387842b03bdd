"""Import this before ONNX Runtime, which otherwise reports its use over the network."""

import os

# In the environment, so that it reaches the processes that the tests start.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
