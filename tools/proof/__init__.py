"""The parts of tools/gpu_proof.py."""
