//! Steps of several sequences and models.
