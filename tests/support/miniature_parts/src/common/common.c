#include "postgres.h"

const char *
common(void)
{
	return "common-1";
}
