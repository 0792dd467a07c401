"""One reader per format. Each gives the pixels of a box, and says where they lie."""
