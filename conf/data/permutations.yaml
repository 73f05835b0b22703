# @package task
# State tracking in which order matters. From task.items=5 on, the group is not solvable.
name: state_tracking
items: 3
