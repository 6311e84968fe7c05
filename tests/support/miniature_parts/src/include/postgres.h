#include <stdio.h>

#include "generated.h"
#include "pg_config.h"
#include "pg_config_manual.h"

#define HEADER "header-1"

typedef struct Block
{
	char		data[BLCKSZ];
} Block;

static inline int
bytes_in_block(void)
{
	return sizeof(Block);
}

extern const char *common(void);
extern int	page(void);
extern const char *plain(void);
