#include "postgres.h"

int
main(void)
{
	printf("%d %s %s %s %s\n", page(), plain(), common(), HEADER, GENERATED);
	return 0;
}
