#define INCLUDED "included-1"
