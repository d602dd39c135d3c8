import pytest
import torch

# Dynamo in torch 2.8 cannot follow named tuples and unions of types. No release between the two has been tried.
needs_new_dynamo = pytest.mark.skipif(torch.__version__ < "2.13", reason="tracing a spec whole needs torch 2.13")
