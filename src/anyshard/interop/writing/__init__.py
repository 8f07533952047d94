"""What the writers of all formats share: the job, its assets, and the state that they write."""
