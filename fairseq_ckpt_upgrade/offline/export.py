def export(*a):
    pass
