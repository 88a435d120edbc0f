//! Runs language models that do not fit in memory.

mod graph;

mod checkpoint;
