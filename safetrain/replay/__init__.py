"""A computation as a function: run it, read its health, put everything back, and run it again.

`protocol.Replay` is what the searches see. `step.Step` replays a training step, and `calls.CallReplay` any other call.
"""
