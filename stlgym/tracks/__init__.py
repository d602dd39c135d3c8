"""Forecasts of recorded tracks, by a mixture of experts behind the STL gate."""

from stlgym.tracks.config import TrackConfig
from stlgym.tracks.predictor import Forecast, TrackPredictor
from stlgym.tracks.recording import Tracks, Windows

__all__ = ["Forecast", "TrackConfig", "TrackPredictor", "Tracks", "Windows"]
