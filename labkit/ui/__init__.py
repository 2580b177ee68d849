"""The panel, its plots and the cell magic: the only place that imports ipywidgets or matplotlib."""
