"""Files that carry encodings: AIMET's, QDQ models and htpflow's own."""
