"""The first stage: run a step, and read its health from the device."""
