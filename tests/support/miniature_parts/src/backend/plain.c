#include "postgres.h"
#include "included.c"

const char *
plain(void)
{
	return "plain-1 " INCLUDED;
}
