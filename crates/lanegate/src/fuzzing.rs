//! The program's parsers, for the fuzz targets.
