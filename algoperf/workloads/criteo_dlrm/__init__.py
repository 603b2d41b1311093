"""DLRM (Naumov et al., 2019) on the Criteo 1TB click logs."""
