"""Many files of one survey: the points that adjoining files lend each other, a record of the work done, and Dask."""
