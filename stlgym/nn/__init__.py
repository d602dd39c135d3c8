"""Plain torch modules: the STL gate, a mixture of GRUs behind it, and the prototype router."""

from stlgym.nn.founding import Founder
from stlgym.nn.gate import STLGate, gate_update
from stlgym.nn.mixture import GRUMixture
from stlgym.nn.router import PrototypeRouter, horizon_gamma

__all__ = ["Founder", "GRUMixture", "PrototypeRouter", "STLGate", "gate_update", "horizon_gamma"]
