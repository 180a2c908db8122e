"""Volume rendering: samples along rays, densities, compositing and normal deflection."""
