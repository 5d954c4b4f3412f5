"""quantkit"""
