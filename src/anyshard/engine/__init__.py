"""The one way in which state is saved and loaded. It knows boxes and stores, and no framework."""
