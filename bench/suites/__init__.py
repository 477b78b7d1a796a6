"""Each module has one `run(rig, report)`, which is one round."""
