"""The work that the ensembles' Python steps do. Only `backend` needs Triton."""
