"""What every layer shares: errors, limits, progress, units and safe writes."""
