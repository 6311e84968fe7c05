from .advisor import Advice as Advice
from .advisor import advise as advise
from .auto import choose_block_size as choose_block_size
from .auto import with_choice as with_choice
from .data_at_size import DataAtSize as DataAtSize
from .limits import describe_limit_changes as describe_limit_changes
from .live.activity import Activity as Activity
from .live.evidence import ServerEvidence as ServerEvidence
