"""From the SDF to a mesh file, and that mesh's scores."""
