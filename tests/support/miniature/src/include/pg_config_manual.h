#define FMGR_ABI_EXTRA "PostgreSQL"
