"""A graph network (Battaglia et al., 2018) on the molecules of ogbg-molpcba."""
