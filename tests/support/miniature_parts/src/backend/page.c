#include "postgres.h"

int
page(void)
{
	return bytes_in_block();
}
