"""What this CPU can be asked to time."""

from pathlib import Path

# Without these instructions bfloat16 is emulated, and its times say nothing.
HAS_BFLOAT16 = "bf16" in Path("/proc/cpuinfo").read_text()
