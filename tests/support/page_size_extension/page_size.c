/* Reports the block size that this library was compiled for. */
#include "postgres.h"
#include "fmgr.h"

PG_MODULE_MAGIC;
PG_FUNCTION_INFO_V1(page_size);

Datum
page_size(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT32(BLCKSZ);
}
