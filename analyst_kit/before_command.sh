# The shell reads this before each of the agent's commands, behind the wall if there is one.
# The service has set $TMPDIR, $kit (this folder) and $fonts (its copy of matplotlib's font list).

# The usual caches are read-only behind a wall, and every chart would come with a complaint.
export MPLCONFIGDIR="$TMPDIR/matplotlib"
export XDG_CACHE_HOME="$TMPDIR/cache"
# A copy, so that no conversation can change what the next one reads.
[ -e "$MPLCONFIGDIR" ] || [ ! -d "$fonts" ] || cp -R "$fonts" "$MPLCONFIGDIR"

# So that when memory runs out, the kernel kills a command and not the server.
{ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null

unset kit fonts
