#include <stdio.h>
#include "../include/pg_config.h"

int
main(void)
{
	printf("%s %d\n", PG_VERSION, BLCKSZ);
	return 0;
}
