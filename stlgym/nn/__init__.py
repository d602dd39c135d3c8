"""Plain torch modules: the STL gate and the prototype router."""

from stlgym.nn.gate import STLGate, gate_update
from stlgym.nn.router import PrototypeRouter, horizon_gamma

__all__ = ["PrototypeRouter", "STLGate", "gate_update", "horizon_gamma"]
