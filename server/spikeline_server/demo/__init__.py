"""`spikeline demo`: the main job from nothing, on a throwaway store."""
