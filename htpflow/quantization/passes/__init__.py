"""The HTP passes, which edit the graph once its encodings are bound."""
