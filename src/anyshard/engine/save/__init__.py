"""The stages of a save: census, plan, snapshot, gather and write."""
